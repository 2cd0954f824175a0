/* Makes a user's text safe to show on a terminal. */
#pragma once

#define PRINTABLE_BYTES 320

/* Writes bytes outside printable ASCII as \xNN, and ends a text that does not fit with "...". */
const char *printable(const char *text, char buffer[static PRINTABLE_BYTES]);

/* The result lasts until the end of the enclosing block. */
#define PRINTABLE(text) printable(text, (char[PRINTABLE_BYTES]){ 0 })
