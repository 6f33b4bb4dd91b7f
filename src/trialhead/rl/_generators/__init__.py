"""The generators that sample replies."""
