#include "shim/redirect.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim/devices.h"
#include "shim/next.h"

/* Every absolute path of ours has this in it. */
#define TELLTALE "infiniband"

/*
 * The one name that a build cannot know. An interface's name fits in its place. The number of any
 * device but the first follows it.
 */
#define INTERFACE_PLACEHOLDER "uroce-main-interface"
#define INTERFACE_FOLDER "/device/net/"

_Static_assert(sizeof(INTERFACE_PLACEHOLDER) >= IF_NAMESIZE, "a name must fit in its place");

static pthread_once_t located = PTHREAD_ONCE_INIT;
static char skeletons[PATH_MAX]; /* Holds one skeleton for each device name. Empty if unknown. */

/*
 * Whether this process has come into the trees, so that a descriptor or the working folder may lie
 * in the skeleton. To any other process, such as one that removes uroce, the skeleton is plain
 * files.
 */
static atomic_bool entered;

/* What follows @prefix in @path, if that is nothing or starts a new component; else NULL. */
static const char *path_after(const char *path, const char *prefix)
{
	size_t length = strlen(prefix);

	if (strncmp(path, prefix, length) != 0 || (path[length] && path[length] != '/'))
		return NULL;
	return path + length;
}

static bool is_ours(const char *path)
{
	return path_after(path, "/sys/class/infiniband") ||
	       path_after(path, "/sys/class/infiniband_verbs") ||
	       path_after(path, "/dev/infiniband");
}

static void locate_skeletons(void)
{
	static const char folder[] = "/skeleton";
	Dl_info library;

	if (!dladdr(skeletons, &library) || !NEXT(realpath)(library.dli_fname, skeletons)) {
		skeletons[0] = '\0';
		return;
	}
	/* The library's file name is longer than what replaces it. */
	memcpy(strrchr(skeletons, '/'), folder, sizeof(folder));
}

static bool have_skeletons(void)
{
	pthread_once(&located, locate_skeletons);
	return skeletons[0];
}

const char *skeleton_public_path(const char *path)
{
	const char *rest = have_skeletons() ? path_after(path, skeletons) : NULL;

	if (!rest || !*rest)
		return NULL;
	rest = strchrnul(rest + 1, '/');
	return is_ours(rest) ? rest : NULL;
}

void skeleton_name_interface(char *name)
{
	if (!entered || strncmp(name, INTERFACE_PLACEHOLDER, strlen(INTERFACE_PLACEHOLDER)) != 0)
		return;

	int saved = errno;
	struct settings device =
		device_of_number(strtoul(name + strlen(INTERFACE_PLACEHOLDER), NULL, 10));
	struct gid_table table;

	if (settings_read_gids(&device, &table) == 0)
		memcpy(name, table.entries[0].ifname, IF_NAMESIZE);
	errno = saved;
}

/* Gives the absolute path of @folder_fd, as programs know it. */
static bool read_folder(int folder_fd, char folder[static PATH_MAX])
{
	if (folder_fd == AT_FDCWD) {
		/* On failure libc's getcwd() walks up the tree, through calls that we wrap. */
		if (syscall(SYS_getcwd, folder, PATH_MAX) < 0)
			return false;
	} else {
		char link[sizeof("/proc/thread-self/fd/-2147483648")];

		snprintf(link, sizeof(link), "/proc/thread-self/fd/%d", folder_fd);

		ssize_t length = NEXT(readlink)(link, folder, PATH_MAX - 1);

		if (length < 0)
			return false;
		folder[length] = '\0';
	}

	const char *public = entered ? skeleton_public_path(folder) : NULL;

	if (public)
		memmove(folder, public, strlen(public) + 1);
	return folder[0] == '/';
}

/*
 * Walks @path from the folder in @absolute, where the root is "". The trees have no links, so ".."
 * can be taken by the letter. Returns whether the walk was ever inside them.
 */
static bool walk(char absolute[static PATH_MAX], const char *path)
{
	size_t length = strlen(absolute);
	bool visited = is_ours(absolute);

	for (path += strspn(path, "/"); *path; path += strspn(path, "/")) {
		size_t step = strcspn(path, "/");

		if (step == 2 && path[0] == '.' && path[1] == '.') {
			length = length ? strrchr(absolute, '/') - absolute : 0;
		} else if (step != 1 || path[0] != '.') {
			if (length + 1 + step >= PATH_MAX)
				return false;
			absolute[length] = '/';
			memcpy(absolute + length + 1, path, step);
			length += 1 + step;
		}
		absolute[length] = '\0';
		visited = visited || is_ours(absolute);
		path += step;
	}
	return visited;
}

/* Replaces the first @count bytes of @text, which has room for @size. */
static bool replace_start(char *text, size_t size, size_t count, const char *start)
{
	size_t start_length = strlen(start);
	size_t rest_bytes = strlen(text + count) + 1;

	if (start_length + rest_bytes > size)
		return false;
	memmove(text + start_length, text + count, rest_bytes);
	memcpy(text, start, start_length); // NOLINT(bugprone-not-null-terminated-result)
	return true;
}

/* The offset in @path of the main interface's name under device/net, or 0. */
static size_t find_interface(const struct settings *device, const char *path)
{
	const char *folder = strstr(path, INTERFACE_FOLDER);
	struct gid_table table;

	if (!folder || settings_read_gids(device, &table))
		return 0;

	const char *name = folder + strlen(INTERFACE_FOLDER);

	return path_after(name, table.entries[0].ifname) ? name - path : 0;
}

/* Rewrites a path of ours, in place, as the one that stands for it. */
static bool map_path(char path[static PATH_MAX])
{
	/* Programs only check that these are character devices which they may read and write. */
	if (device_has_node(path))
		return replace_start(path, PATH_MAX, strlen(path), "/dev/null");

	struct settings device = device_of_path(path);
	size_t name = find_interface(&device, path);
	char placeholder[sizeof(INTERFACE_PLACEHOLDER "4294967295")];

	/* With no precision, zero is written as nothing. */
	snprintf(placeholder, sizeof(placeholder), INTERFACE_PLACEHOLDER "%.0u", device.device);
	if (name && strchr(path + name, '/'))
		return replace_start(path, PATH_MAX, name, "/sys/class/net/");
	if (name && !replace_start(path + name, PATH_MAX - name, strlen(path + name), placeholder))
		return false;

	entered = true;
	return have_skeletons() && replace_start(path, PATH_MAX, 0, DEVICE_NAME(&device)) &&
	       replace_start(path, PATH_MAX, 0, "/") && replace_start(path, PATH_MAX, 0, skeletons);
}

static bool translate(int folder_fd, const char *path, char result[static PATH_MAX])
{
	if (path[0] != '/' && !read_folder(folder_fd, result))
		return false;
	if (path[0] == '/' || !result[1])
		result[0] = '\0';

	if (!walk(result, path) || (is_ours(result) && !map_path(result)))
		return false;

	/* A last slash says that the path must be a folder. */
	size_t length = strlen(result);

	if (!length || path[strlen(path) - 1] == '/')
		return replace_start(result + length, PATH_MAX - length, 0, "/");
	return true;
}

bool redirect_is_possible(const char *path)
{
	return path && *path && ((entered && *path != '/') || strstr(path, TELLTALE));
}

const char *redirect(int folder_fd, const char *path, char buffer[static PATH_MAX])
{
	int saved = errno;
	bool translated = translate(folder_fd, path, buffer);

	errno = saved;
	return translated ? buffer : path;
}

/* A shell that changed into the trees starts its commands in the skeleton. */
__attribute__((constructor)) static void check_working_folder(void)
{
	int saved = errno;
	char folder[PATH_MAX];

	if (read_folder(AT_FDCWD, folder) && strstr(folder, TELLTALE) &&
	    skeleton_public_path(folder))
		entered = true;
	errno = saved;
}
