"""Episodes of many turns: the user's tools and environments, and how they answer the model."""
