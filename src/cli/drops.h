/* `uroce drops`. */
#pragma once

#include "base/settings.h"

/* Prints a line "reason count" for each reason, summed over the devices. A failure is logged. */
int drops_print(const struct settings *settings);
