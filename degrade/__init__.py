"""Keep an LLM agent answering when its tools and models fail."""
