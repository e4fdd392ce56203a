"""Reading the tables, folders and lists in which users keep their items and labels."""
