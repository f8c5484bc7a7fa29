cpdef bytes current_folder()
