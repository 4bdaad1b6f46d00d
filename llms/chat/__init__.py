"""What knows about conversations: chat templates, the formats of tool calls, and thinking."""
