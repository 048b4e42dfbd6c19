// Every page loads this. Each module acts only where the page has its markup.

import "./charts.js";
import "./dialogs.js";
import "./downloads.js";
import "./forms.js";
import "./live.js";
import "./log.js";
import "./theme.js";
import "./ticks.js";
