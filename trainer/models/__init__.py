"""Built-in models, written against the public interface only."""
