"""leakguard"""
