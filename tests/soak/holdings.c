#include "holdings.h"

#include <glob.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PATH_BYTES 64
#define LINE_BYTES 512
#define BLOCKS_PER_KIB 2
#define FAST_FILE "/memfd:uroce-fast-memory"

static FILE *open_proc(pid_t pid, const char *name)
{
	char path[PATH_BYTES];

	snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
	return fopen(path, "re");
}

long status_number(pid_t pid, const char *field)
{
	FILE *file = open_proc(pid, "status");
	char line[LINE_BYTES];
	long number = 0;

	if (!file)
		return 0;
	while (fgets(line, sizeof(line), file)) {
		if (strncmp(line, field, strlen(field)) == 0)
			number = strtol(line + strlen(field), NULL, 10);
	}
	fclose(file);
	return number;
}

/* Pages that have moved back may be a private mapping of the file, and are the program's own. */
static bool shows_moved_pages(const char *line)
{
	return strstr(line, FAST_FILE) && strchr(line, ' ')[strlen(" rw-")] == 's';
}

bool is_moved(const void *address)
{
	FILE *file = open_proc(getpid(), "maps");
	char line[LINE_BYTES];
	bool is_found = false;

	if (!file)
		return false;
	while (fgets(line, sizeof(line), file)) {
		char *rest;
		uintptr_t start = strtoul(line, &rest, 16);

		if ((uintptr_t)address < strtoul(rest + 1, NULL, 16)) {
			is_found = (uintptr_t)address >= start && shows_moved_pages(line);
			break;
		}
	}
	fclose(file);
	return is_found;
}

static void add_mappings(pid_t pid, struct holdings *held)
{
	FILE *file = open_proc(pid, "maps");
	char line[LINE_BYTES];

	if (!file)
		return;
	while (fgets(line, sizeof(line), file)) {
		held->shared_mappings += strstr(line, " /memfd:") && !strstr(line, FAST_FILE);
		held->fast_mappings += shows_moved_pages(line);
	}
	fclose(file);
}

/* Pages that are left in such a file take memory, though nobody maps them. */
static long fast_file_kib(const char *descriptor)
{
	char target[PATH_BYTES] = "";
	struct stat file;

	if (readlink(descriptor, target, sizeof(target) - 1) < 0 || !strstr(target, FAST_FILE) ||
	    stat(descriptor, &file))
		return 0;
	return file.st_blocks / BLOCKS_PER_KIB;
}

static void add_descriptors(pid_t pid, struct holdings *held)
{
	char pattern[PATH_BYTES];
	glob_t found = { 0 };

	snprintf(pattern, sizeof(pattern), "/proc/%d/fd/*", pid);
	glob(pattern, GLOB_NOSORT, NULL, &found);
	held->descriptors += found.gl_pathc;
	for (size_t i = 0; i < found.gl_pathc; i++)
		held->memory_kib += fast_file_kib(found.gl_pathv[i]);
	globfree(&found);
}

struct holdings holdings_of(pid_t pid)
{
	struct holdings held = {
		.threads = status_number(pid, "Threads:"),
		.memory_kib = status_number(pid, "RssAnon:") + status_number(pid, "RssShmem:"),
	};

	add_descriptors(pid, &held);
	add_mappings(pid, &held);
	return held;
}
