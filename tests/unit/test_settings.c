/* The settings, and the escaping of a user's text in their messages. */

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/printable.h"
#include "base/settings.h"

static int clear_variables(void **state)
{
	return unsetenv(PERSONA_VARIABLE) | unsetenv(FABRIC_VARIABLE);
}

static void test_defaults(void **state)
{
	struct settings settings;

	assert_int_equal(settings_from_environment(&settings), 0);
	assert_string_equal(settings.persona->device_name, "uroce0");
	assert_string_equal(settings.fabric, "");
}

static void test_unknown_persona_changes_nothing(void **state)
{
	struct settings settings;

	setenv(PERSONA_VARIABLE, "mlx5", true);
	assert_int_equal(settings_from_environment(&settings), 0);
	setenv(PERSONA_VARIABLE, "mlx", true);
	assert_int_equal(settings_from_environment(&settings), -EINVAL);
	assert_int_equal(settings.persona->vendor_id, 0x02c9);
}

static void test_fabric_name_is_never_cut_short(void **state)
{
	char name[FABRIC_NAME_MAX + 2] = "";
	struct settings settings;

	memset(name, 'x', FABRIC_NAME_MAX);
	setenv(FABRIC_VARIABLE, name, true);
	assert_int_equal(settings_from_environment(&settings), 0);
	assert_string_equal(settings.fabric, name);

	name[FABRIC_NAME_MAX] = 'x';
	setenv(FABRIC_VARIABLE, name, true);
	assert_int_equal(settings_from_environment(&settings), -EINVAL);
}

static void test_printable_text_fits_wherever_an_escape_falls(void **state)
{
	char text[2 * PRINTABLE_BYTES] = "";

	assert_string_equal(PRINTABLE("a\033\377"), "a\\x1b\\xff");
	for (size_t plain = 0; plain < 4; plain++) {
		memset(text, '\n', sizeof(text) - 1);
		memset(text, 'x', plain);

		const char *shown = PRINTABLE(text);

		assert_true(strlen(shown) < PRINTABLE_BYTES);
		assert_string_equal(strrchr(shown, '\\'), "\\x0a...");
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(test_defaults, clear_variables),
		cmocka_unit_test_setup(test_unknown_persona_changes_nothing, clear_variables),
		cmocka_unit_test_setup(test_fabric_name_is_never_cut_short, clear_variables),
		cmocka_unit_test(test_printable_text_fits_wherever_an_escape_falls),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
