/* The environment variables that put uroce into a program. */
#pragma once

/*
 * Adds uroce to this process's variables for the loader and the sanitizers, keeping what they hold.
 * Doing it twice changes nothing. Returns 0, or a negative errno that it has logged.
 */
int environment_prepare(void);

/* Prints those variables, and the options' own, as commands for a POSIX shell. */
void environment_print(void);
