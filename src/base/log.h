/* The only way that the library writes to its host's terminal. */
#pragma once

/*
 * Prints "uroce: " and one line on standard error, leaving errno alone. It is for faults of set-up
 * that an errno cannot explain: the line names the cause and, where there is one, the cure.
 */
void log_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
