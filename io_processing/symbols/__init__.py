"""What a reply is read with: a lexer that turns ids into characters and tags, and a cursor over those."""
