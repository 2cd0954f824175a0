#include "base/printable.h"

#include <stdio.h>
#include <string.h>

const char *printable(const char *text, char buffer[static PRINTABLE_BYTES])
{
	const char *limit = buffer + PRINTABLE_BYTES - sizeof("\\xNN...");
	char *end = buffer;

	for (; *text && end <= limit; text++) {
		unsigned char byte = *text;

		if (byte >= ' ' && byte <= '~')
			*end++ = *text;
		else
			end += sprintf(end, "\\x%02x", byte);
	}
	strcpy(end, *text ? "..." : "");
	return buffer;
}
