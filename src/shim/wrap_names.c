/* The calls that return names, in which nothing of the skeleton may show. */

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "shim/next.h"
#include "shim/redirect.h"

/* What _FORTIFY_SOURCE turns realpath() into. */
char *__realpath_chk(const char *path, char *resolved, size_t room);

/* @resolved is the real path of @target, which stands for @path, or NULL. */
static char *make_public(const char *path, const char *target, char *resolved)
{
	const char *public = resolved && target != path ? skeleton_public_path(resolved) : NULL;

	if (public) {
		memmove(resolved, public, strlen(public) + 1);
		skeleton_name_interface(strrchr(resolved, '/') + 1);
	}
	return resolved;
}

EXPORT char *realpath(const char *path, char *resolved)
{
	const char *target = REDIRECT(AT_FDCWD, path);

	return make_public(path, target, NEXT(realpath)(target, resolved));
}

EXPORT char *__realpath_chk(const char *path, char *resolved, size_t room)
{
	const char *target = REDIRECT(AT_FDCWD, path);

	return make_public(path, target, NEXT(__realpath_chk)(target, resolved, room));
}

EXPORT char *canonicalize_file_name(const char *path)
{
	const char *target = REDIRECT(AT_FDCWD, path);

	return make_public(path, target, NEXT(canonicalize_file_name)(target));
}

#define WRAP_READDIR(name, entry_type)                                                             \
	EXPORT struct entry_type *name(DIR *folder)                                                \
	{                                                                                          \
		struct entry_type *entry = NEXT(name)(folder);                                     \
                                                                                                   \
		if (entry)                                                                         \
			skeleton_name_interface(entry->d_name);                                    \
		return entry;                                                                      \
	}

#define WRAP_SCANDIR(name, entry_type)                                                             \
	EXPORT int name(const char *path, struct entry_type ***entries,                            \
			int (*filter)(const struct entry_type *),                                  \
			int (*compare)(const struct entry_type **, const struct entry_type **))    \
	{                                                                                          \
		const char *target = REDIRECT(AT_FDCWD, path);                                     \
		int count = NEXT(name)(target, entries, filter, compare);                          \
                                                                                                   \
		for (int i = 0; i < count; i++)                                                    \
			skeleton_name_interface((*entries)[i]->d_name);                            \
		return count;                                                                      \
	}

WRAP_READDIR(readdir, dirent)
WRAP_READDIR(readdir64, dirent64)
WRAP_SCANDIR(scandir, dirent)
WRAP_SCANDIR(scandir64, dirent64)
