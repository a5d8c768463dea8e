"""OpenTelemetry: any export of spans read as traces, and spans collected from a live agent."""
