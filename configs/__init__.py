"""Recipes, their typed schema, and loading and validation."""
