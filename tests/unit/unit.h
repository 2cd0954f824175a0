/* cmocka, with the headers that must precede it, and what several unit tests need. */
#pragma once

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/util.h"

static inline bool all_bytes_are(const void *memory, size_t count, uint8_t value)
{
	const uint8_t *bytes = memory;

	return bytes[0] == value && memcmp(bytes, bytes + 1, count - 1) == 0;
}
