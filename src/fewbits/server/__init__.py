"""OpenAI's HTTP interface. Scheduling is in `inference`."""
