"""What programs use: an agent, and the conversations that it holds."""
