"""Keeps llama.cpp servers, and their neighbours on the GPU, answering."""
