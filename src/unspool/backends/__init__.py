"""Back ends: each turns an IR function into something that can be called."""
