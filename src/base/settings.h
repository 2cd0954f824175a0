/* The options of `uroce run`, which reach the library as environment variables. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/persona.h"

#define FABRIC_VARIABLE "UROCE_FABRIC"
#define FABRIC_NAME_MAX 64

struct settings {
	const struct persona *persona;
	char fabric[FABRIC_NAME_MAX + 1]; /* Empty for the default fabric. */
};

/* Reads UROCE_PERSONA and UROCE_FABRIC. A bad value is logged, and gives -EINVAL. */
int settings_from_environment(struct settings *settings);

/* Whether the two describe the same device. */
bool settings_are_equal(const struct settings *a, const struct settings *b);
