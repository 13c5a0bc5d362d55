"""What `drypoint export` knows about Hugging Face models: their inputs, their tokenizers and their tasks."""
