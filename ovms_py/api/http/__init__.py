"""What any protocol needs of HTTP: guards, bodies, streams and failures. It knows no protocol."""
