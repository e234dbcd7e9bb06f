// One process for all, since each would load the engine and make the huge database anew.
import "./changes.js";
import "./past.js";
import "./positions.js";
import "./processes.js";
import "./restore.js";
