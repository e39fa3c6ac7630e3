"""What is known of particular libraries. Any other is still seen, as the transports that it leaves open."""
