"""A server of OpenAI's and Anthropic's APIs, in front of the scheduler."""
