"""Reading a user's grammar, schema or regex, and giving it to llguidance in a form that is safe."""
