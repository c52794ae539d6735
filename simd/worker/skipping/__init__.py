"""Leaves out the frames that nobody will see, inside a chunk of actions or a repeated one."""
