/* The definitions that the shim's wrappers stand in front of: libc's, or another preload's. */
#pragma once

#define EXPORT __attribute__((visibility("default")))

/* clang-format off */
#define NEXT_FUNCTIONS(X)                                                                     \
	X(open) X(open64) X(openat) X(openat64)                                               \
	X(__open_2) X(__open64_2) X(__openat_2) X(__openat64_2)                               \
	X(fopen) X(fopen64) X(freopen) X(freopen64)                                           \
	X(stat) X(stat64) X(lstat) X(lstat64) X(fstatat) X(fstatat64) X(statx)                \
	X(access) X(eaccess) X(euidaccess) X(faccessat)                                       \
	X(getxattr) X(lgetxattr) X(listxattr) X(llistxattr)                                   \
	X(readlink) X(readlinkat) X(__readlink_chk) X(__readlinkat_chk)                       \
	X(realpath) X(__realpath_chk) X(canonicalize_file_name)                               \
	X(chdir) X(opendir) X(readdir) X(readdir64) X(scandir) X(scandir64)
/* clang-format on */

#define NEXT_INDEX(name) NEXT_INDEX_##name,
enum next_index {
	NEXT_FUNCTIONS(NEXT_INDEX) NEXT_COUNT
};

void *next_function(enum next_index index);

#define NEXT(name) ((__typeof__(&(name)))next_function(NEXT_INDEX_##name))

/* @arguments brings its own parentheses. */
#define NEXT_CALL(name, arguments) NEXT(name) arguments // NOLINT(bugprone-macro-parentheses)
