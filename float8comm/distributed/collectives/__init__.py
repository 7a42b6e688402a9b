"""The drop-in calls, point to point, and their forms for the compiler and DTensor."""
