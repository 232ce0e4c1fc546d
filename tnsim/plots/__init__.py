"""Pictures of results. Figures are made without pyplot, so they need no screen and leave no state behind."""
