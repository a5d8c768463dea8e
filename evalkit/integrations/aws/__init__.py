"""AWS: AgentCore runtimes and evaluators, and Bedrock as a judge."""
