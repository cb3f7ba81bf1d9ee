// Everything in the API except <qs/testing.h>.
#pragma once

#include "qs/batch.h"
#include "qs/client.h"
#include "qs/history.h"
#include "qs/node.h"
#include "qs/proxy.h"
#include "qs/reader.h"
#include "qs/recovery.h"
#include "qs/replica.h"
#include "qs/scan.h"
#include "qs/security.h"
#include "qs/server.h"
#include "qs/stats.h"
#include "qs/store.h"
#include "qs/types.h"
#include "qs/watch.h"
#include "qs/working_set.h"
