"""This package deploys an agent, waits until it is ready, and tears it down."""
