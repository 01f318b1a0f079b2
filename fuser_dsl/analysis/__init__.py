"""Questions about a schedule that need no sizes: how axes correspond, and what is legal."""
