/* The calls that open a file. For an attribute they give a memfd that holds its present value. */

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shim/attributes.h"
#include "shim/next.h"
#include "shim/redirect.h"

/* What _FORTIFY_SOURCE turns the calls with no mode into. */
int __open_2(const char *path, int flags);
int __open64_2(const char *path, int flags);
int __openat_2(int folder_fd, const char *path, int flags);
int __openat64_2(int folder_fd, const char *path, int flags);

static int fail(int error)
{
	errno = error;
	return -1;
}

static int open_line(char *text, bool close_on_exec)
{
	int fd = memfd_create("uroce-sysfs", MFD_ALLOW_SEALING | (close_on_exec ? MFD_CLOEXEC : 0));
	ssize_t length = strlen(text);

	if (fd < 0)
		return -1;

	text[length++] = '\n';
	if (pwrite(fd, text, length, 0) != length) {
		close(fd);
		return fail(ENOMEM);
	}
	fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK);
	return fd;
}

/* Kept out of line, so that its buffer is not on the stack of every open(). */
__attribute__((noinline)) static int skeleton_open(const char *path, int flags)
{
	if ((flags & O_ACCMODE) != O_RDONLY || (flags & (O_CREAT | O_TRUNC)))
		return fail(EACCES);

	/* The skeleton decides what exists, and serves the folders. */
	int fd = NEXT(open)(path, flags);

	if (fd < 0 || (flags & O_PATH))
		return fd;

	char text[ATTRIBUTE_BYTES];
	int error = attribute_read(skeleton_public_path(path), text);

	if (error == -ENOENT)
		return fd;
	close(fd);

	/* In Linux these files open, and reading them gives EINVAL. So it is with an epoll set. */
	if (error == -ENODATA)
		return epoll_create1(flags & O_CLOEXEC ? EPOLL_CLOEXEC : 0);
	return error ? fail(-error) : open_line(text, flags & O_CLOEXEC);
}

static bool leads_to_skeleton(const char *path, const char *target)
{
	return target != path && skeleton_public_path(target);
}

static int skeleton_open_for_stream(const char *path, const char *mode)
{
	int access = mode[0] == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR;

	return skeleton_open(path, access | (strchr(mode, 'e') ? O_CLOEXEC : 0));
}

static FILE *skeleton_fopen(const char *path, const char *mode)
{
	int fd = skeleton_open_for_stream(path, mode);

	if (fd < 0)
		return NULL;

	FILE *stream = fdopen(fd, mode);

	if (!stream)
		close(fd);
	return stream;
}

/* freopen() must keep the stream's descriptor number, so the attribute is moved onto it. */
static FILE *skeleton_freopen(const char *path, const char *mode, FILE *stream)
{
	int fd = skeleton_open_for_stream(path, mode);

	if (fd < 0)
		return NULL;

	stream = NEXT(freopen)(path, mode, stream);
	if (stream && dup3(fd, fileno(stream), strchr(mode, 'e') ? O_CLOEXEC : 0) < 0)
		stream = NULL;
	close(fd);
	return stream;
}

/* The mode is there only if the flags ask for a new file. */
#define READ_MODE(flags)                                                                           \
	({                                                                                         \
		va_list rest;                                                                      \
		va_start(rest, flags);                                                             \
		bool creates = ((flags)&O_CREAT) || ((flags)&O_TMPFILE) == O_TMPFILE;              \
		mode_t given = creates ? va_arg(rest, mode_t) : 0;                                 \
		va_end(rest);                                                                      \
		given;                                                                             \
	})

/* @parameters has a "path". Both calls use "target" in its place. */
#define WRAP(type, name, parameters, folder_fd, our_call, next_arguments)                          \
	EXPORT type name parameters                                                                \
	{                                                                                          \
		const char *target = REDIRECT(folder_fd, path);                                    \
                                                                                                   \
		return leads_to_skeleton(path, target) ? (our_call)                                \
						       : NEXT_CALL(name, next_arguments);          \
	}

#define WRAP_OPEN(name)                                                                            \
	WRAP(int, name, (const char *path, int flags, ...), AT_FDCWD,                              \
	     skeleton_open(target, flags), (target, flags, READ_MODE(flags)))
#define WRAP_OPENAT(name)                                                                          \
	WRAP(int, name, (int fd, const char *path, int flags, ...), fd,                            \
	     skeleton_open(target, flags), (fd, target, flags, READ_MODE(flags)))
#define WRAP_OPEN_2(name)                                                                          \
	WRAP(int, name, (const char *path, int flags), AT_FDCWD, skeleton_open(target, flags),     \
	     (target, flags))
#define WRAP_OPENAT_2(name)                                                                        \
	WRAP(int, name, (int fd, const char *path, int flags), fd, skeleton_open(target, flags),   \
	     (fd, target, flags))
#define WRAP_FOPEN(name)                                                                           \
	WRAP(FILE *, name, (const char *path, const char *mode), AT_FDCWD,                         \
	     skeleton_fopen(target, mode), (target, mode))
#define WRAP_FREOPEN(name)                                                                         \
	WRAP(FILE *, name, (const char *path, const char *mode, FILE *stream), AT_FDCWD,           \
	     skeleton_freopen(target, mode, stream), (target, mode, stream))

WRAP_OPEN(open)
WRAP_OPEN(open64)
WRAP_OPENAT(openat)
WRAP_OPENAT(openat64)
WRAP_OPEN_2(__open_2)
WRAP_OPEN_2(__open64_2)
WRAP_OPENAT_2(__openat_2)
WRAP_OPENAT_2(__openat64_2)
WRAP_FOPEN(fopen)
WRAP_FOPEN(fopen64)
WRAP_FREOPEN(freopen)
WRAP_FREOPEN(freopen64)
