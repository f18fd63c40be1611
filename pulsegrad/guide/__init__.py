"""From a symptom to a tool. One catalogue feeds the commands, the MCP server and the docs."""
