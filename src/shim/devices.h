/* The devices that the trees show, which the environment decides anew at each call. */
#pragma once

#include "base/settings.h"

#define DEVICE_NAME_BYTES 32

/*
 * The settings of the device that the public @path belongs to. For a path that names none, or one
 * that does not exist, they are those of the last device.
 */
struct settings device_of_path(const char *path);

/* The same for the device with this number. */
struct settings device_of_number(unsigned long number);

/* Whether @path is a character file that exists. */
bool device_has_node(const char *path);

const char *device_name(const struct settings *device, char name[static DEVICE_NAME_BYTES]);

/* The result lasts until the end of the enclosing block. */
#define DEVICE_NAME(device) device_name(device, (char[DEVICE_NAME_BYTES]){ 0 })
