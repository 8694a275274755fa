"""OpenAI's and Anthropic's HTTP interfaces. Scheduling is in `runtime`."""
