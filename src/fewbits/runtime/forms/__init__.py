"""How chat models write reasoning and tool calls: the forms, their grammars and their parser."""
