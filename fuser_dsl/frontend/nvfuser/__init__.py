"""What exists so that scripts written for nvFuser run after changing the import."""
