"""Facts about IR that several passes need. Nothing here changes a program."""
