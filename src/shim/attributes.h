/* The content of the files in the stand-in sysfs. cmake/Shim.cmake lists the files themselves. */
#pragma once

/* Enough for a mask of 8192 processors. */
#define ATTRIBUTE_BYTES 2560

/*
 * Writes what the file with the public @path holds now, with no newline. Returns 0; -ENOENT if it
 * is no attribute; -ENODATA for a detail of an empty GID slot; or another negative errno.
 */
int attribute_read(const char *path, char text[static ATTRIBUTE_BYTES]);
