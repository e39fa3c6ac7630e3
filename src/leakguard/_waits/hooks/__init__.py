"""What asyncio, anyio and trio keep private about waits."""
