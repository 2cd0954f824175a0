/* Unpredictable numbers, for tags and addresses that must not be guessed or repeated. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

static inline uint64_t random_u64(void)
{
	uint64_t value;

	arc4random_buf(&value, sizeof(value));
	return value;
}
