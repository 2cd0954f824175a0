#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

void log_error(const char *format, ...)
{
	int saved = errno;
	char line[1024];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	fprintf(stderr, "uroce: %s\n", line);
	errno = saved;
}
