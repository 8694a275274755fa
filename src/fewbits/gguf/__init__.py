"""GGUF, the format of llama.cpp and Ollama. Each subpackage is a layer of its own."""
