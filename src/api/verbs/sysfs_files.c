/* The verbs' access to sysfs. The path shim stands behind these calls as behind any other. */

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* Exported, but in no installed header. */
const char *ibv_get_sysfs_path(void);
int ibv_read_sysfs_file(const char *folder, const char *file, char *text, size_t size);

const char *ibv_get_sysfs_path(void)
{
	return "/sys";
}

/* Returns the length of the text without its last newline, or -1 with errno. */
int ibv_read_sysfs_file(const char *folder, const char *file, char *text, size_t size)
{
	char path[PATH_MAX];

	if (snprintf(path, sizeof(path), "%s/%s", folder, file) >= PATH_MAX) {
		errno = ENAMETOOLONG;
		return -1;
	}

	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return -1;

	ssize_t length = read(fd, text, size);

	close(fd);
	if (length < 0)
		return -1;
	if (length > 0 && text[length - 1] == '\n')
		length--;
	if ((size_t)length == size) {
		errno = EOVERFLOW;
		return -1;
	}
	text[length] = '\0';
	return length;
}
