"""`init` and its parts: the recipes, their templates, and the estimate of how long each would train."""
