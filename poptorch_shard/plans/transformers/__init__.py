"""All that knows the models of transformers. None of it imports that package."""
