#include "base/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/printable.h"

int settings_from_environment(struct settings *settings)
{
	const char *persona_name = getenv(PERSONA_VARIABLE);
	const struct persona *persona = persona_find(persona_name);
	const char *fabric = getenv(FABRIC_VARIABLE) ?: "";
	size_t fabric_bytes = strlen(fabric);

	if (!persona) {
		log_error("unknown persona '%s': --persona and %s take uroce or mlx5",
			  PRINTABLE(persona_name), PERSONA_VARIABLE);
		return -EINVAL;
	}
	if (fabric_bytes > FABRIC_NAME_MAX) {
		log_error("the fabric name has %zu bytes: --fabric and %s take at most %d",
			  fabric_bytes, FABRIC_VARIABLE, FABRIC_NAME_MAX);
		return -EINVAL;
	}

	*settings = (struct settings){ .persona = persona };
	memcpy(settings->fabric, fabric, fabric_bytes);
	return 0;
}

bool settings_are_equal(const struct settings *a, const struct settings *b)
{
	return a->persona == b->persona && strcmp(a->fabric, b->fabric) == 0;
}
